"""Chat formats that publishers define in code and not by a template."""
