from buildsys.commands.main import main

main()
