from tests.protocol.messages import PAGE, text


def test_the_manual_lists_the_messages_as_they_are():
    assert PAGE.read_text() == text(), "run `python -m tests.protocol.messages`"
