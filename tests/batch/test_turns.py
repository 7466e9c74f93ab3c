import threading

from toolkit.batch.turns import Turns


def test_a_slide_is_planned_while_another_has_the_turn_and_then_waits_for_it():
    turns, planned, events = Turns(1), threading.Event(), []

    def next_slide():
        with turns.slide(plans_first=True) as take_turn:
            planned.set()
            take_turn()
            events.append("next")

    with turns.slide(plans_first=False):
        (thread := threading.Thread(target=next_slide)).start()
        assert planned.wait(60)
        thread.join(0.05)
        events.append("first")
    thread.join()
    assert events == ["first", "next"]
