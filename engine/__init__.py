"""From a Plan and a Spec to a verdict. Imports neither torch nor triton."""
