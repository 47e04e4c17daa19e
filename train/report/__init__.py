"""What a person sees of a run: its progress, its report, its suspect examples and the scores of its exports."""
