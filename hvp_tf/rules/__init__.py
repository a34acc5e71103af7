"""All that is known of each op: `table.rule_for` gives its `Rule`."""
