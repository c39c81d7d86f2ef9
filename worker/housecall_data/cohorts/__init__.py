"""Apply a question to an export: select records, people, index dates and labels."""
