"""The `pt3` command. Each subcommand imports what it needs, so that `--help` is fast."""
