"""The method of team Home Sweet Home, which ranked first in the COVID-19 DREAM Challenge."""
