"""What runs in a contender's process when it is timed, and the timer itself."""
