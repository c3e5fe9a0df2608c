"""Offline HTML reports and images."""
