"""Organizers' actions on teams and submissions, and their overview of a challenge."""
