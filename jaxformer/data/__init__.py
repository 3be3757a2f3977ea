"""From the user's files to token ids. Every file is read through `reading`."""
