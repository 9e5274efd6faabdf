"""MetaSchedule records, in a folder for each GPU."""
