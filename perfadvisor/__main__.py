from perfadvisor.cli import main

main()
