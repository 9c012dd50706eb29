"""From strings and files to jobs: targets, `--arg`, `--where`, marks and plug-ins."""
