"""Options: those that every script has, where their values come from, and the command line."""
