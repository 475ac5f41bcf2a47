"""Dates, time zones and schedules."""
