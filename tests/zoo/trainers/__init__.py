"""Ten single-file trainers after papers, written with no regard to what Sounder can compile."""
