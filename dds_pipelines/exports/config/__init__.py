"""The config files of exports, and the jobs that they add up to."""
