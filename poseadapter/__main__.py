from poseadapter.cli.app import main

main()
