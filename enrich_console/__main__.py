from enrich_console.cli import main

main()
