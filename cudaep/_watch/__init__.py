"""Looking inside a loop: steps, a progress bar, explanations, profiles and plots."""
