"""What each op does with the accumulator of the main loop."""
