"""The time and the workspace that one op takes."""
