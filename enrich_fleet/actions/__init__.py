"""The operator's actions, each one typed function. The command line, REST and MCP are thin skins on them."""
