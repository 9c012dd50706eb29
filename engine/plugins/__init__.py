"""Runs the domains that a user loads, on analyses that the engine has finished with.

Nothing flows back into a proof, so a domain can take a pass away and never give one. `launches` and `subjects`
are what it may ask, `findings` is what it may say, `panel` runs it, and `dump` shows its values.
"""
