"""`infer`: works out the rules that port one model's weights to another."""
