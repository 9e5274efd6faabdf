"""MetaSchedule records for each GPU."""
