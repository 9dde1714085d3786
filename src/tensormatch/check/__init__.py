"""Options, walking containers, pairing, the verdict, assertions and matchers."""
