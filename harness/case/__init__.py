"""Case files: their schema, their prompts, and where they are found."""
