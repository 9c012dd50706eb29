"""The spec language's index notation. Spec files import it as `formalera.specs.language`."""
