"""All that is done to text on its way into a translation model, and on its way out."""
