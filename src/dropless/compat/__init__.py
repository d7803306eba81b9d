"""The interfaces of torchtitan, megablocks, stk and transformers, translated onto dropless. Import the one you need."""
