module example.com/quire

go 1.19
