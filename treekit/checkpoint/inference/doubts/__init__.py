"""What a port leaves to a guess, as questions for the user."""
