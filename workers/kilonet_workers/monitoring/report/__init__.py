"""The HTML page of `kilonet report`. The modules work out what it shows, and templates/ holds its markup."""
