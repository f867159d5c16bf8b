"""Trees, selectors, schedules and other tools that know nothing of compression."""
