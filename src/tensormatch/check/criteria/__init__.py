"""What a pair must meet under each criterion, and when meeting it means little."""
