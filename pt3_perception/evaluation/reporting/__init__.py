"""Turns summaries and scores into reports: a verdict, rated figures and tables."""
