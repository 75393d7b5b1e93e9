def test_the_command_animates_and_spares_other_files(cli, tmp_path):
    (mine := tmp_path / "mine.html").write_text("mine")
    command = ["trace", "--example", "bandit", "--until", "2", "--animate"]
    assert "--overwrite" in cli(*command, str(mine)).err
    assert mine.read_text() == "mine"
    assert ".html or .gif" in cli(*command, "run.txt").err
    for _ in range(2):
        assert cli(*command, "run.html").status == 0
    assert "base64" in (tmp_path / "run.html").read_text("utf-8")
