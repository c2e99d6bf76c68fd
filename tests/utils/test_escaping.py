from csi2q_jax.utils.escaping import escape_control_characters


def test_only_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[2J\n\u202eb\udcfc") == r"a\x1b[2J\n\u202eb\udcfc"
    assert escape_control_characters(name := "会議室\u3000ランプ\xa0👨\u200d🎨") == name
