"""The search for inputs on which a kernel is less accurate than its reference, once the proof in floats has stopped."""
