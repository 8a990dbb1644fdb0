"""A test module for each patch in edits/fixes. It must run on upstream without the fork."""
