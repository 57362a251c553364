from lidc_agent.cli import main

main()
