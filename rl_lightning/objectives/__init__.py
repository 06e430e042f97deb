"""Pure tensor functions: returns, advantages and losses."""
