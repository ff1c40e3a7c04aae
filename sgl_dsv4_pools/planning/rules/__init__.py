"""What a server, a pair or a release's parser would refuse."""
