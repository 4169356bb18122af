"""`diff` and `assert_same`: how two trees differ."""
