"""Runs the checks that a user loads. `subjects` is what they may ask, and `findings` what they may say."""
