from tenzr_mlir.cli.main import main

main()
