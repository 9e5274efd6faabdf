"""The tuner: MetaSchedule's builder, runner and records around the rules' candidates."""
