"""Human evaluation: Binary Orientation Verification (section 5.1) and the user study (section 5.4)."""
