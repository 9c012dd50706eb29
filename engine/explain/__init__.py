"""What a verdict says beside its result: a row for each access, and the steps of a proof. Nothing here decides."""
