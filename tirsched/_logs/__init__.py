"""Tuning logs: a stock MetaSchedule `JSONDatabase` folder, plus a manifest."""
