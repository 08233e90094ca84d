"""Valid starting calls ("seeds") for every operator."""
