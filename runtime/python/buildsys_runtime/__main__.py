from buildsys_runtime.commands.main import main

main()
